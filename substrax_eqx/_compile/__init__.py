"""Programs: tracing afresh, reading and rewriting a trace, compiling, and caching."""
