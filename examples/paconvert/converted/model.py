import paddle


class Net(paddle.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = paddle.nn.Conv2d(3, 8, 3, padding=1)
        self.norm = paddle.nn.BatchNorm2D(num_features=8)
        self.head = paddle.compat.nn.Linear(8, 4)

    def forward(self, x):
        x = paddle.nn.functional.gelu(self.norm(self.conv(x)))
        x = paddle.nn.functional.avg_pool2d(
            x=x, kernel_size=3, stride=2, padding=1, exclusive=False
        )
        x = (
            x.view(x.size(0), x.size(1), -1).max(axis=2),
            x.view(x.size(0), x.size(1), -1).argmax(axis=2),
        )[0]
        return paddle.softmax(self.head(x), dim=-1)
