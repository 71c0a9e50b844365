"""Containers of GPU code (ELF, fatbins, bundles), their line tables, and the vendors' tools."""
