"""Errors and messages, atomic files, and what leans on another library's private names."""
