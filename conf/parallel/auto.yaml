# The layout and recompute that the planner expects to be fastest, of those that fit. Degrees that you set stay.
auto: true
