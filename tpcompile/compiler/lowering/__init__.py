"""From one device's graph with layouts to one rank's graph with collectives."""
