# Every way to split the model and the batch.
tp: auto
pp: auto
sp: auto
vpp: auto
cp: auto
ep: auto
etp: auto
