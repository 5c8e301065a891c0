# megasweep plans the whole sweep itself. These are the axes that a file lists.
params: null
