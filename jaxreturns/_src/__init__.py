"""The implementation. Nothing here is public; docs/architecture.md describes the layers."""
