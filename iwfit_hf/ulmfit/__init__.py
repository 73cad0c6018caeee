"""`iwfit ulmfit`: the three stages of Howard and Ruder (2018)."""
