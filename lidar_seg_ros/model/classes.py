"""The output classes of a model."""

from typing import Annotated

from pydantic import Field

from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.common.config import StrictModel

ColourChannel = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[ColourChannel, ColourChannel, ColourChannel]
RawId = Annotated[int, Field(ge=0, lt=1 << 16)]


class PointClass(StrictModel, frozen=True):
    name: str
    colour: Colour
    file_id: RawId  # the raw class id written to `.label` files


# SemanticKITTI's classes in the benchmark's order. The colours are the benchmark's, except for unlabeled, bicyclist,
# sidewalk and traffic-sign, whose originals are invisible on a dark background or too similar to person's or road's.
SEMANTICKITTI_CLASSES = tuple(
    PointClass(name=class_id.name.lower().replace("_", "-"), file_id=class_id.value, colour=colour)
    for class_id, colour in (
        (ClassId.UNLABELED, (128, 128, 128)),
        (ClassId.CAR, (100, 150, 245)),
        (ClassId.BICYCLE, (100, 230, 245)),
        (ClassId.MOTORCYCLE, (30, 60, 150)),
        (ClassId.TRUCK, (80, 30, 180)),
        (ClassId.OTHER_VEHICLE, (0, 0, 255)),
        (ClassId.PERSON, (255, 30, 30)),
        (ClassId.BICYCLIST, (0, 255, 170)),
        (ClassId.MOTORCYCLIST, (150, 30, 90)),
        (ClassId.ROAD, (255, 0, 255)),
        (ClassId.PARKING, (255, 150, 255)),
        (ClassId.SIDEWALK, (125, 70, 150)),
        (ClassId.OTHER_GROUND, (175, 0, 75)),
        (ClassId.BUILDING, (255, 200, 0)),
        (ClassId.FENCE, (255, 120, 50)),
        (ClassId.VEGETATION, (0, 175, 0)),
        (ClassId.TRUNK, (135, 60, 0)),
        (ClassId.TERRAIN, (150, 240, 80)),
        (ClassId.POLE, (255, 240, 150)),
        (ClassId.TRAFFIC_SIGN, (255, 255, 255)),
    )
)
# The classes of street21, whose names and colours every class set can use.
STANDARD_CLASSES = (
    *SEMANTICKITTI_CLASSES,
    PointClass(name="other-object", file_id=ClassId.OTHER_OBJECT.value, colour=(0, 160, 150)),
    PointClass(name="noise", file_id=ClassId.OUTLIER.value, colour=(90, 90, 110)),
)
