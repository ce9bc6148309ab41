"""A method of one's own. In this folder, ``tdahub evaluate`` takes it as ``-e my_method:Ridge``."""

import torch

from tdahub import Explainer


class Ridge(Explainer):
    """A row's weight in a ridge regression on the pixels, signed by whether the labels agree."""

    def __init__(self, model, train_dataset, damping=30.0, **kwargs):
        super().__init__(model, train_dataset, **kwargs)
        rows = torch.stack([image for image, label in train_dataset]).flatten(1)
        self.labels = torch.tensor([int(label) for image, label in train_dataset])
        curvature = rows.T @ rows + damping * torch.eye(rows.shape[1])
        self.solved = torch.linalg.solve(curvature, rows.T)  # [pixels, training rows]

    def explain(self, test_data, targets):
        agrees = targets[:, None] == self.labels
        return test_data.flatten(1) @ self.solved * torch.where(agrees, 1.0, -0.1)
