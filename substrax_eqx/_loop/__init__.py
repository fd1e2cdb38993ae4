"""The host side of training: staging, schedules, validation and logging."""
