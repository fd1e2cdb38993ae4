"""What users call and hold. Only this layer sees all the others."""
