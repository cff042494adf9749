"""Trains a small convolutional network. It is written for CUDA, and knows nothing of teletensor:

teletensor run examples/torch_digits.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
batches = DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=50, shuffle=True, pin_memory=True)

layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(576, 10)
model = nn.Sequential(*layers).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
for epoch in range(5):
    for batch, targets in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch.cuda()), targets.cuda())
        loss.backward()
        optimizer.step()
    print(f"Epoch {epoch}: loss {loss.item():.3f}")

with torch.no_grad():
    guesses = model.eval()(images[1500:].cuda()).argmax(1).cpu()
print(f"Accuracy on {torch.cuda.get_device_name()}: {(guesses == labels[1500:]).float().mean():.1%}")
