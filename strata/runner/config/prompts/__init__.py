"""Prompt files as people save them. docs/prompts.md lists the forms."""
