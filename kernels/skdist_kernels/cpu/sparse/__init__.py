"""The loops that evaluate a formula on sparse rows."""
