"""A training script in PaddleRec's style: python -m integration.frameworks.paddle_train NAME"""

import sys

import paddle

from integration.frameworks import paddle_loaders

if __name__ == "__main__":
    paddle.seed(0)
    model = paddle.nn.Linear(4, 1)
    optimizer = paddle.optimizer.SGD(1e-4, parameters=model.parameters())
    train_dataloader = getattr(paddle_loaders, sys.argv[1])()
    test_dataloader = paddle_loaders.sharded()
    for _ in range(2):
        for features, _ in train_dataloader():
            model(features).mean().backward()
            optimizer.step()
            optimizer.clear_grad()
    print(model.weight.numpy().tolist())
