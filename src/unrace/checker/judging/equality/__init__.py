"""Whether two racing stores write the same value. `stores` asks the question, and the rest are ways to
answer."""
