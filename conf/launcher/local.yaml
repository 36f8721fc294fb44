kind: local # train on this machine, in the foreground
