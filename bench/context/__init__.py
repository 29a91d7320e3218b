"""What long sequences cost a rank in memory. Counted in one process, whose collectives move nothing."""
