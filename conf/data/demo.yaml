# The built-in handwritten digits, which stand in whenever data.train is not set.
train: null
val: null
