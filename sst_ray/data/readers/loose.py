"""Images that are files of their own: class folders and flat folders."""

from sst_ray.data.rows import File, Listing, make_rows

IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff"),
    *(".bmp", ".gif", ".avif", ".heic", ".heif", ".ppm", ".pgm"),
)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS)


def labels_from_folders(names: list[str]) -> list[str | None]:
    """Each path's class is the first of its folders that is not common to all the paths."""
    folders = [name.split("/")[:-1] for name in names]
    depth = 0
    while all(len(path) > depth + 1 and path[depth] == folders[0][depth] for path in folders) and folders:
        depth += 1
    return [path[depth] if path else None for path in folders]


def index(source: str, files: list[File]) -> Listing:
    names = [file.name for file in files]
    labels = labels_from_folders(names)
    rows = make_rows(
        names,
        source=source,
        label=labels,
        container="file",
        file=[file.url for file in files],
        size=[file.size for file in files],
        stamp=[file.stamp for file in files],
    )
    return Listing("class folders" if any(labels) else "flat folder", rows)
