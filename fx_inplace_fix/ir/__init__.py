"""The data that the stages hand to each other: sites, traces, hazards and plans."""
