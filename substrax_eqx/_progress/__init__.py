"""Where a run stands: its history, its best score so far, and its arrays at one step."""
