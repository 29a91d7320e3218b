"""What runs on a rank: exchanges between layouts, process groups and the boundary ops."""
