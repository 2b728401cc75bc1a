"""The commands, their flags and their help.

A command's arguments are the keywords of its Python function. Only those that the user gave are passed on, so each
default stands in that function alone.
"""

from .command_parser import Command, positive


def _add_settings(command: Command, model: str = "--model") -> None:
    command.flag("-p --preset", "fast, default or accurate")
    command.flag("--smoothness", "1 by default; larger values give a gentler field", type=positive(float))
    command.flag(model, "default, paper, or the folder of a training run")
    command.flag("-d --device", "cpu, cuda or cuda:N; a GPU is used if there is one")


def _add_pair_options(command: Command, moving: str) -> None:
    _add_settings(command)
    command.flag("-t --transform", "rigid, affine or deformable (the default)")
    command.flag("-f --fixed_mask", "only what lies inside this mask of FIXED drives the result")
    command.flag("--moving_mask", f"the same for {moving}")
    command.flag("--fixed_lesion", "marks a lesion of FIXED, which then keeps its shape")
    command.flag("--moving_lesion", f"the same for {moving}")
    command.switch("--overwrite", "replace results of other inputs or settings")


def _commands() -> dict[str, Command]:
    fixed = "an image (NIfTI, MGZ, NRRD, MHA or a DICOM folder), or a template's name such as MNI152NLin2009cAsym"
    register = Command(
        "register",
        "Registers MOVING to FIXED.",
        "the folder for the warped image, both fields, the affine, qc.png and report.json",
        fixed=fixed,
        moving="the image to move",
    )
    _add_pair_options(register, "MOVING")
    register.flag("--initial", "start from this result folder, or another tool's transform, of MOVING onto FIXED")

    chain = (
        "result folders or other programs' files, in the order that the data travels; after a name, ,inverse reverses "
        "that link, and ,format=NAME ,moving=IMAGE ,fixed=IMAGE say what its file does not"
    )
    apply = Command(
        "apply",
        "Carries images, labels, points, surfaces or tracts from moving to fixed, or writes the Jacobian.",
        "the file to write; for a batch, a folder",
        many="result",
        result=chain,
    )
    apply.flag("--image", "an image or 4-D series")
    apply.flag("--labels", "a label map, whose ids stay exact")
    apply.flag("-p --points", "CSV with x, y and z in RAS mm, or Slicer markups")
    apply.flag("--surface", "a GIFTI or FreeSurfer surface")
    apply.flag("--tracts", "streamlines, as .tck or .trk")
    apply.switch("-j --jacobian", "write moving volume over fixed volume")
    apply.flag("--reference", "an image whose grid the output takes")
    apply.flag("--spacing", "the size of the output's voxels, in mm", type=positive(float))
    apply.flag("--interpolation", "nearest, linear (the default), cubic or lanczos; labels take linear as an option")
    apply.flag("--fill", "the value beyond the input's field of view; by default 0, or air for a CT", type=float)
    apply.switch("--no_antialias", "do not blur an image before it goes onto a much coarser grid")
    apply.switch("--header_only", "write a rigid transform into a copy's header, and resample nothing")
    apply.switch("--log", "with --jacobian, its natural logarithm")
    apply.switch("-n --nonlinear_only", "with --jacobian or --modulate, leave out the affine's change of volume")
    apply.switch("--modulate", "with --image, keep its amount, such as a tissue's volume, and not its values")
    apply.flag("--fwhm", "with --image, smooth by a Gaussian of this full width in mm", type=positive(float))

    convert = Command(
        "convert",
        "Writes one or more transforms as one file for ANTs, FSL, FreeSurfer, SPM or MRtrix.",
        "the file to write, whose ending chooses among the program's formats",
        many="transforms",
        transforms=chain,
    )
    convert.flag("--to", "ants, fsl, freesurfer, spm or mrtrix", required=True)
    for command in (apply, convert):
        command.switch("--inverse", "go the whole way back, from fixed to moving")
        command.switch("-f --force", "go on although the links seem not to meet, or the input to belong elsewhere")

    batch = Command(
        "batch",
        "Registers many scans to FIXED. Run it again to do what is missing or changed.",
        "the folder for each scan's result, summary.csv and index.html",
        many="inputs",
        fixed=fixed,
        inputs="a folder, a glob, a BIDS tree, a CSV list, or the scans themselves",
    )
    _add_pair_options(batch, "the scans: a folder or glob of files named like them, or one file for all")

    template = Command(
        "template",
        "Builds the average brain of a group, and registers every scan to it.",
        "the folder for template.nii.gz, its mask, each scan's result, summary.csv and index.html",
        many="inputs",
        inputs="a folder, a glob, a BIDS tree, a CSV list, or the scans themselves",
    )
    _add_settings(template)

    longitudinal = Command(
        "longitudinal",
        "Registers one person's visits in a space of their own, and measures the change between them.",
        "the folder for the person's template, each visit's result, the maps of change and volumes.csv",
        many="scans",
        scans="two or more visits, the baseline first; or a folder, a glob, a BIDS subject or a CSV list",
    )
    longitudinal.flag("--labels", "a label map on the first scan, whose volumes are followed through the visits")
    longitudinal.flag("--smoothness", "1 by default; larger values give a gentler field", type=positive(float))
    longitudinal.flag("-d --device", "cpu, cuda or cuda:N; a GPU is used if there is one")
    for command in (template, longitudinal):
        command.flag("--spacing", "the template's voxel size in mm; by default the scans'", type=positive(float))
        command.flag("--moving_mask", "only what lies inside counts: a folder or glob of files named like the scans")
        command.flag("--moving_lesion", "the same for lesions, which keep their shape and stay out of the template")
        command.switch("--overwrite", "replace a template of other scans or settings")

    morphometry = Command(
        "morphometry",
        "Writes a batch's maps of local volume for statistics, with their mean, deviation and analysis mask.",
        "the folder for maps/, mean.nii.gz, deviation.nii.gz, mask.nii.gz, scans.csv and volumes.csv",
        batch="the output folder of icnet batch or icnet template",
    )
    morphometry.flag("--image", "a folder or glob of tissue maps named like the scans; without it, log Jacobians")
    morphometry.flag("--labels", "an atlas on the template, for a table of volumes by label")
    morphometry.flag("--fwhm", "smooth the maps by a Gaussian of this full width in mm", type=positive(float))
    morphometry.flag("--spacing", "the size of the maps' voxels, in mm", type=positive(float))
    morphometry.flag("--mask", "the part of the template to analyse; by default its brain")
    morphometry.switch("-n --nonlinear_only", "leave the affine's change of volume, the brain's size, out of the maps")

    segment = Command(
        "segment",
        "Labels IMAGE by a vote of atlases, and writes each label's volume and a picture beside the labels.",
        "the label map to write",
        image="the scan to label",
    )
    segment.flag("-a --atlases", "a folder with images/ and labels/", required=True)
    segment.flag("-f --fusion", "local (the default) weights each atlas by its local similarity; majority, all alike")
    _add_settings(segment, "-m --model")

    landmarks = Command(
        "landmarks",
        "Places landmarks on IMAGE, as the mean of the atlases' points, with their spread.",
        "the .csv, .fcsv or .mrk.json to write",
        image="the scan to place them on",
    )
    landmarks.flag("-a --atlases", "a folder with images/ and landmarks/", required=True)
    _add_settings(landmarks, "-m --model")

    prepare = Command(
        "prepare",
        "Prepares scans as the ICNet paper does, into a training folder.",
        "the folder to write",
        inputs="a folder with images/, and optionally labels/ and landmarks/",
    )
    prepare.switch("--overwrite", "replace what was prepared from other inputs")

    bids = Command(
        "bids",
        "Registers a BIDS dataset's T1 scans to a template, as a BIDS App, and writes BIDS Derivatives.",
        output="",
        bids_dir="the dataset's root folder",
        output_dir="the folder for the derivatives",
        analysis_level="participant registers the scans; group summarises what has been registered",
    )
    bids.flag("--participant_label", "only these participants, with or without sub-", nargs="+")
    bids.flag("--template", "a template's name; MNI152NLin2009cAsym by default")
    _add_settings(bids)
    bids.switch("--overwrite", "replace results of other settings")
    studies = batch, template, longitudinal, morphometry, bids
    return {one.prog.split()[1]: one for one in (register, apply, convert, *studies, segment, landmarks, prepare)}


COMMANDS = _commands()
