import onnxruntime


def build():
    return onnxruntime.InferenceSession("model.int8.onnx")


def call_model(session, picture):
    frame = picture[..., ::-1]  # As OpenCV reads it.
    pixels = frame.transpose(2, 0, 1)[None].astype("float32") / 255
    return session.run(None, {"x": pixels})[0]
