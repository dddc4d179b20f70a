name: darts
