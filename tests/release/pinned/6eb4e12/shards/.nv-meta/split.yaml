split_parts:
  train:
  - train-000000.tar
  val:
  - val-000000.tar
exclude: []
