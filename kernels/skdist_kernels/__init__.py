"""Private machine code for skdist. Nothing here knows a metric by name."""
