"""From the keys and curves that the user wrote to the values that each step is given."""
