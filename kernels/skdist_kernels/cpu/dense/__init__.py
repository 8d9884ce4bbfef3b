"""The loops that evaluate a formula on dense rows."""
