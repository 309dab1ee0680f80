"""Commands that measure mmrt. See docs/performance.md."""
