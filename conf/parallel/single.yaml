# No model parallelism: each device holds the whole model.
tp: 1
sp: false
pp: 1
vpp: 1
cp: 1
ep: 1
etp: 1
encoder_pp: 0
encoder_tp: 1
