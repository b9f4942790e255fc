# Made-up labels: abstract nouns that describe no image, each one token for Flan-T5.
# Model-written. The splits share no word.
train: >-
  access account action advice alliance anger angle anxiety appeal argument aspect attempt
  attitude autumn award balance bargain basis bonus border bottom boundary breath budget burden
  campaign capacity career caution ceremony chance choice claim clarity climate comfort command
  comment concept concern contest context control courage credit crime crisis culture curiosity
  custom damage danger deadline debate debt decade decision degree delay demand deposit depth
  detail device dialogue dignity dispute distance domain draft drama dream duty edition effect
  element empathy energy entry episode essay estate event example exchange exercise failure faith
  fame fashion fatigue favor fear feature flavor focus force forecast format formula fortune
  freedom friction glory grace gratitude gravity growth guess guidance habit harmony health height
  honor hope humor idea identity impulse income index insight instinct interest interval journey
  justice language lecture legacy legend leisure length lesson liberty license limit loan logic
  loyalty luck luxury magic majority mandate manner margin matter memory merit message method
  mission moment momentum mood motion mystery myth nation nature occasion offense offer opinion
  origin outcome passion patience pattern payment peace penalty pension period permit phase phrase
  plot poem policy poverty power practice pride priority process profit promise proof purpose
  quarter quest quote range rank ratio reason recipe record relief remedy rent report request
  rescue result revenue review rhythm risk ritual rule safety sample scope score season secret
  sector segment sense sequence series session shame shift silence skill slogan speed spirit
  status story stress subject success summary supply surprise survey symbol sympathy task taste
  theme theory thought threat topic trade tradition trend trial trick trouble trust truth unit
  value variety venture verdict version victory virtue volume wealth weight welfare wonder worth
  youth zone
validation: >-
  agenda audience belief category century charge charm contract council discount doubt emotion
  ethics evidence expense factor fault fiction goal history issue labor mercy minute mistake
  notion pleasure price privacy progress protocol quality region service speech strategy talent
  tension union vision
test: >-
  affair amount approach assembly benefit cause chapter conflict desire economy effort error
  excuse fantasy finance future genius gesture grade heritage impact league level measure member
  notice outlook portion praise premium pressure prize reform respect reward rival routine salary
  scheme signal solution source strength style system tribute update vote wage wisdom
