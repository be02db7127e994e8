"""`--weights thumbnail:N`: each plane shrunk to N x N pixels."""

from icvit.inference.encoders.base import Encoder


class Thumbnail(Encoder):
    name = "thumbnail"

    def __init__(self, request):
        super().__init__(request)
        self.size = int(request.argument or 4)
        self.width, self.fingerprint = self.size**2, request.address
        self.scale_by(request.scaling())

    def encode(self, inputs):
        return inputs.planes.flatten(2)
