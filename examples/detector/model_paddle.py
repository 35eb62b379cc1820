import paddle
from paddle import nn
from paddle.nn import functional as F


class Detector(nn.Layer):
    """Takes one dict, with a list of boxes for each image."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2D(3, 8, 3, stride=2)
        self.boxes = nn.Linear(8, 16)

    def forward(self, inputs):
        features = F.relu(self.backbone(inputs["image"])).mean([2, 3])
        boxes = F.sigmoid(self.boxes(features).reshape([-1, 4, 4]))
        distances = [(true[:, None] - boxes[n]).abs().sum(-1) for n, true in enumerate(inputs["gt_bbox"])]
        return {"boxes": boxes, "loss": paddle.concat(distances).min(-1).mean()}


def call_model(model, image, boxes_0, boxes_1):
    return model({"image": image, "gt_bbox": [boxes_0, boxes_1]})
