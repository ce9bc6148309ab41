"""A user's own data, model and training function."""

import torch
from sklearn.datasets import load_wine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

LDS = {"task": "linear_datamodeling", "task_args": {"subsets": 3, "keep_checkpoints": True}}
RAW, Y = (torch.tensor(part) for part in load_wine(return_X_y=True))
X = ((RAW - RAW.mean(0)) / RAW.std(0)).float()
TRAIN, EVAL = (TensorDataset(X[start::2], Y[start::2]) for start in (0, 1))


class WineNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(13, width), nn.Tanh(), nn.Linear(width, 3))

    def forward(self, inputs):
        return self.layers(inputs)


def fit(model, dataset, seed, lr=0.05, kind=torch.optim.Adam):
    optimizer = kind(model.parameters(), lr)
    for _ in range(5):
        for inputs, labels in DataLoader(dataset, 32, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
