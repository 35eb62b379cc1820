import paddle


def build():
    return paddle.vision.models.resnet50()
