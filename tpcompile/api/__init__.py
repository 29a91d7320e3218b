"""What users call and pass: `parallelize`, plans, styles, marks and options, and the report that they get."""
