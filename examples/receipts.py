"""Draw receipts, with a table of what each says, for docs/evaluation.md. Shops, dates and prices are made up."""

import argparse
import csv
import datetime
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

OWNERS = ("Alder", "Brightwell", "Corner", "Dunmore", "Eastgate", "Fenwick", "Harbour", "Ivy", "Juniper", "Millstone")
TRADES = ("Bakery", "Cafe", "Deli", "Grocers", "Market", "Pantry")
GOODS = ("Apples", "Bread", "Butter", "Cheese", "Coffee", "Eggs", "Honey", "Milk", "Olives", "Rice", "Soup", "Tea")
WIDTH, HEIGHT, MARGIN, LINE = 400, 512, 36, 36


def draw_receipt(chance: random.Random) -> tuple[Image.Image, dict[str, str]]:
    """The date is printed day first, and wanted in ISO form. The cash that was handed over is not the total."""
    shop = f"{chance.choice(OWNERS)} {chance.choice(TRADES)}"
    date = datetime.date(2025, 1, 1) + datetime.timedelta(chance.randrange(730))
    prices = {name: chance.randrange(80, 1500) for name in chance.sample(GOODS, chance.randint(2, 5))}
    total = sum(prices.values())
    cash = total + -total % 1000
    image = Image.new("RGB", (WIDTH, HEIGHT), tuple(chance.randint(232, 255) for _ in range(3)))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(chance.randint(22, 27))
    pen.text((WIDTH / 2, 50), shop.upper(), "black", ImageFont.load_default(30), anchor="mm")
    pen.text((WIDTH / 2, 96), date.strftime(chance.choice(("%d/%m/%Y", "%d %b %Y"))), "black", font, anchor="mm")
    for number, (name, cents) in enumerate(
        [*prices.items(), ("TOTAL", total), ("Cash", cash), ("Change", cash - total)]
    ):
        top = 140 + LINE * number + 20 * (number >= len(prices))
        pen.text((MARGIN, top), name, "black", font)
        pen.text((WIDTH - MARGIN, top), f"{cents / 100:.2f}", "black", font, anchor="ra")
    rule = 146 + LINE * len(prices)
    pen.line((MARGIN, rule, WIDTH - MARGIN, rule), "black", 2)
    image = image.rotate(chance.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor="gray")
    return image, {"shop": shop, "date": date.isoformat(), "total": f"{total / 100:.2f}"}


def write_split(out: Path, split: str, count: int) -> None:
    chance = random.Random(split)
    (out / split).mkdir(parents=True, exist_ok=True)
    with (out / f"{split}.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, ["image", "shop", "date", "total"])
        table.writeheader()
        for number in range(count):
            image, fields = draw_receipt(chance)
            image.save(out / split / f"{number}.png")
            table.writerow({"image": f"{split}/{number}.png", **fields})
    print(f"{out / split}.csv: {count:,} receipts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--train", type=int, default=32, help="how many receipts to train on")
    parser.add_argument("--test", type=int, default=16, help="how many to judge by")
    arguments = parser.parse_args()
    write_split(arguments.out, "train", arguments.train)
    write_split(arguments.out, "test", arguments.test)


if __name__ == "__main__":
    main()
