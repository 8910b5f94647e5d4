"""Images, as each protocol spells them."""

import base64
import io

from PIL import Image, ImageDraw, ImageFont


def picture(colour, size=(256, 256), word=""):
    file, image = io.BytesIO(), Image.new("RGB", size, colour)
    ImageDraw.Draw(image).text((60, 200), word, "black", ImageFont.load_default(110))
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def part(url, protocol="chat"):
    if protocol == "messages":
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]},
        }
    return (
        {"type": "input_image", "image_url": url}
        if protocol == "responses"
        else {"type": "image_url", "image_url": {"url": url}}
    )


def words(text, protocol="chat"):
    return {"type": "input_text" if protocol == "responses" else "text", "text": text}
