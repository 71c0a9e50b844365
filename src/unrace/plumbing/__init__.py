"""What any program needs: reading and writing files, a cache, and patching other libraries."""
