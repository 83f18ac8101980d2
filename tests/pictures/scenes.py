"""Drawn pictures, each with a question about it."""

from PIL import Image, ImageDraw, ImageFont


def sign(text, size=(640, 160), ground="white", ink="black"):
    image = Image.new("RGB", size, ground)
    font = ImageFont.load_default(min(size[1] // 2, 3 * size[0] // (2 * len(text))))
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), text, ink, font, anchor="mm")
    return image


def shapes(kind, colours, size=(480, 480)):
    image = Image.new("RGB", size, "white")
    step = size[0] / len(colours)
    for index, colour in enumerate(colours):
        centre = (step * (index + 0.5), size[1] / 2, min(step, size[1]) / 3)
        ImageDraw.Draw(image).regular_polygon(centre, {"triangle": 3, "square": 4, "circle": 64}[kind], fill=colour)
    return image


def chart(heights, size=(640, 320)):
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    for index, (label, height) in enumerate(heights.items()):
        left = 40 + index * size[0] / len(heights)
        draw.rectangle((left, size[1] - 50 - height, left + 110, size[1] - 50), "steelblue")
        draw.text((left, size[1] - 44), label, "black", ImageFont.load_default(30))
    return image


def landscape(size=(640, 480)):
    image = Image.new("RGB", size, "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 340, *size), "forestgreen")
    draw.ellipse((500, 40, 590, 130), "gold")
    draw.rectangle((180, 230, 360, 370), "white", "black")
    draw.polygon([(160, 230), (270, 130), (380, 230)], "firebrick")
    draw.rectangle((250, 290, 295, 370), "saddlebrown")
    return image
