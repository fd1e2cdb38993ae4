"""What the user writes: fields, hooks, and what hooks return."""
