"""Applies some gradients to one matrix with torch.optim.Muon."""

import sys

import numpy as np
import torch

given = np.load(f"{sys.argv[1]}/in.npz")
weight = torch.nn.Parameter(torch.tensor(given["weight"]))
muon = torch.optim.Muon([weight], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
for grad in given["grads"]:
    weight.grad = torch.tensor(grad)
    muon.step()
np.save(f"{sys.argv[1]}/out.npy", weight.detach().numpy())
