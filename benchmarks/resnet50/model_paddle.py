import paddle


def build():
    model = paddle.vision.models.resnet50()
    return model
