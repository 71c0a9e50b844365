"""Where the corpus comes from: each module has `recipes()`."""
