__module__: megatron.energon
__class__: CrudeWebdataset
subflavors:
  vlmkit_format: 1
