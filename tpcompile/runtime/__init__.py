"""What runs on a rank: collectives between layouts, the checks between ranks, and the state of each mesh."""
