from trimtab.apis.translate import Translation as Translation
from trimtab.apis.translate import translate as translate
