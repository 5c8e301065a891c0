# Long enough to time a layout and to see its loss part from another.
train_iters: 20
