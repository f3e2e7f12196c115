"""What a retrieval run keeps of each scored row, in place of its margins: [rows, WIDTH] whole numbers.

The first two columns are the rank of the row's image among the images when its text is the query, and the rank of its
text when its image is. Ranks count from 1, and 11 stands for any rank after 10. The other columns name images and texts
by the first scored row that has them: the row's own two, its text's top images and its image's top texts. They have -1
where the gallery is too small.
"""

TOP = 5
IMAGE, TEXT = 2, 3
TOP_IMAGES, TOP_TEXTS = slice(4, 4 + TOP), slice(4 + TOP, 4 + 2 * TOP)
WIDTH = TOP_TEXTS.stop
