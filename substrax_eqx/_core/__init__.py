"""What every other part builds on: errors, trees, arrays, files and devices."""
