"""Starting jobs through submitit, and supervising them from inside."""
