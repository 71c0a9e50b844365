"""How each kind of operation is executed. `table.py` names the function that makes its steps."""
